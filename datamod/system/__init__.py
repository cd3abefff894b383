"""What datamod needs from the operating system."""
