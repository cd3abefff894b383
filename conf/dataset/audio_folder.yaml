defaults:
  - /datamod_dataset_audio_folder@_here_
