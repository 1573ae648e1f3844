"""The trained policy: acting, saving, loading and ONNX export."""
