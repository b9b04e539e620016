"""What a VM boots from: its user-data, and the bundle that follows."""
