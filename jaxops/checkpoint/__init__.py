"""Reading checkpoints from the Hugging Face hub or a folder. Not public."""
