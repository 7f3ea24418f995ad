"""Reading and writing the model files of kraken, without PyTorch."""
