# Audio clips in class folders, or listed in a manifest table.
defaults:
  - /datamod_dataset_audio_folder@_here_
