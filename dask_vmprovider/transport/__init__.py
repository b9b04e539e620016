"""How this computer reaches a cluster: certificates, the hub's client and tunnels."""
