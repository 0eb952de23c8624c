"""An HTTP server for models. It needs the extra `serve`."""
