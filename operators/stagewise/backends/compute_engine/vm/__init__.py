"""What one VM is made of: its type, its request and its startup script."""
