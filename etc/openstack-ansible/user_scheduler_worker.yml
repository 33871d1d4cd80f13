# The switch. Run install.yml first, and then copy this to /etc/openstack_deploy/.
# The unit keeps the name nova-scheduler.
nova_scheduler_init_overrides:
  Service:
    ExecStart: >-
      /opt/scheduler-worker/bin/scheduler-nova
      --config-file /etc/nova/nova.conf
      --config-file /etc/scheduler-worker/switch.conf
    # SIGTERM goes only to the worker, which answers its open calls before it stops the bridge.
    KillMode: mixed
