"""scheduler-agent: the daemon that reports a libvirt host to the workers.

`main` runs the loop, and `reporter` decides when to publish. `machine` reads the kernel's view of
the host and `hypervisor` reads libvirt's. `report` combines the two into a host report.

In this package a guest is a libvirt domain, and a cell is a NUMA node.
"""
