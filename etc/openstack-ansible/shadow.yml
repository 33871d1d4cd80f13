# Starts the shadow, as the unit scheduler-shadow, beside the first nova-scheduler.
# Run install.yml first. To stop the shadow for good, add -e shadow_state=stopped.
- name: Run a shadow of nova-scheduler
  hosts: nova_scheduler[0]
  user: root
  roles:
    - role: systemd_service
      systemd_user_name: "{{ nova_system_user_name | default('nova') }}"
      systemd_group_name: "{{ nova_system_group_name | default('nova') }}"
      systemd_slice_name: scheduler-shadow
      systemd_services:
        - service_name: scheduler-shadow
          execstarts: >-
            /opt/scheduler-worker/bin/scheduler-nova
            --config-file /etc/nova/nova.conf
            --config-file /etc/scheduler-worker/shadow.conf
          state_directory: scheduler-shadow
          state: "{{ shadow_state | default('restarted') }}"
          enabled: "{{ shadow_state | default('') != 'stopped' }}"
          config_overrides:
            Service:
              KillMode: mixed
