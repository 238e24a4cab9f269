"""Finding, decoding and caching the images of a data set."""
