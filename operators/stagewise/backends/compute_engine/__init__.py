"""`ComputeEngine`: a fleet of VMs."""
