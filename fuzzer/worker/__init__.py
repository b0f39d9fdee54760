"""All that touches a device. It runs only in disposable processes."""
