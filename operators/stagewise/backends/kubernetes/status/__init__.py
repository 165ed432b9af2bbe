"""What a pod's status, its events and the nodes say of an attempt."""
