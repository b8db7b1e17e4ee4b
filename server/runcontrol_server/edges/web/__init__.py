"""The web server, which puts the edges that speak HTTP on one port. `routes` lists them."""
