"""Programs written for TensorRT, run unedited on tactica."""
