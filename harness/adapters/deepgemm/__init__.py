"""DeepGEMM, of which vLLM and SGLang each ship their own copy."""
