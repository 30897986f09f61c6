"""Lightning hooks over the core, written once for both of Lightning's namespaces."""
