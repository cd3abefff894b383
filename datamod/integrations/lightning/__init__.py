"""The DataModule, and its support for Lightning's strategies and LightningCLI."""
