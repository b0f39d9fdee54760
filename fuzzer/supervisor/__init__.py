"""The loop that feeds workers and keeps findings. It never touches a device."""
