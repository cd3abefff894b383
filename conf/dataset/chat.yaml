# Conversations, or prompts and completions, for fine-tuning a language model.
defaults:
  - /datamod_dataset_chat@_here_
