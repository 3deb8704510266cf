"""The public namespaces of training, such as `placement.io`. Each holds only public names."""
