"""What a config will feed the model, found without training."""
