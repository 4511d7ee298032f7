# Join the Ray that is running on this machine, as on the head node of a Ray cluster.
defaults: [ray, _self_]
address: auto
