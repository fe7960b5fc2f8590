"""The host's side of an allow list of hosts: its entries, the rules on addresses, and the proxy."""
