"""Humming, which vLLM and SGLang run as a backend."""
