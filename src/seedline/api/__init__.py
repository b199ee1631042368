"""The implementation of the public functions. Import them from `seedline`."""
