"""From the images that users pass to the pixels and tokens that the engine takes."""
