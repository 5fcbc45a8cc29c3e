"""fastdecode: Hugging Face models that generate at the speed of the hardware."""
