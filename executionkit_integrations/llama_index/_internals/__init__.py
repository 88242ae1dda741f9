"""All that patches or inspects the objects of LlamaIndex and of its providers' clients."""
