# The switch. Copy this to /etc/kolla/globals.d/scheduler-worker.yml, and name your registry.
# The tag follows Nova's, so build the image again before each upgrade.
nova_scheduler_image_full: "registry.example.org/nova-scheduler-worker:{{ nova_scheduler_tag }}"
