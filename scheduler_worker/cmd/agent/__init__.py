"""scheduler-agent: the daemon that reports a libvirt host."""
