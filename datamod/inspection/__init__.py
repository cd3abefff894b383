"""`datamod inspect`: checks what a config will feed the model, without training."""
