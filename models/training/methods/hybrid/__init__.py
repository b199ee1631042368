"""The rice purity paper's method: frozen ImageNet features with a classical classifier."""
