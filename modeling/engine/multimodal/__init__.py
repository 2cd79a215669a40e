"""Images in the engine: their place in prompts, the vision encoder and its cache, and each step's image inputs."""
