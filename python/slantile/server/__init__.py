"""OpenAI's API on the decoder, for `slantile serve`."""
