# Installs scheduler-nova beside Nova, and writes its options. It starts nothing.
#   openstack-ansible install.yml -e scheduler_worker_wheel=/path/to/WHEEL
# If python3 is older than 3.11, install a newer one and add -e scheduler_worker_python=python3.12.
- name: Install scheduler-nova
  hosts: nova_scheduler
  user: root
  environment: "{{ deployment_environment_variables | default({}) }}"
  vars:
    copied_wheel: "/opt/scheduler-worker/{{ scheduler_worker_wheel | basename }}"
    # The ledger uses the account of Nova's API database.
    ledger_account: "{{ nova_api_galera_user | default('nova_api') }}:{{ nova_api_container_mysql_password }}"
    ledger_server: "{{ nova_galera_address | default(galera_address) }}:{{ galera_port | default(3306) }}"
    ledger_ca: "{{ '&ssl_ca=' ~ galera_ssl_ca_cert if galera_ssl_ca_cert | default('') else '' }}"
    ledger_tls: "{{ '?ssl_verify_cert=true' ~ ledger_ca if galera_use_ssl | bool else '' }}"
  tasks:
    - name: Make the folders
      ansible.builtin.file:
        path: "{{ item }}"
        state: directory
        mode: "0755"
      loop: [/opt/scheduler-worker, /etc/scheduler-worker]

    - name: Copy the wheel
      ansible.builtin.copy:
        src: "{{ scheduler_worker_wheel }}"
        dest: "{{ copied_wheel }}"
        mode: "0644"

    - name: Install it in an environment of its own
      ansible.builtin.pip:
        name: "scheduler-worker[openstack,mysql] @ file://{{ copied_wheel }}"
        virtualenv: /opt/scheduler-worker
        virtualenv_command: "{{ scheduler_worker_python | default('python3') }} -m venv"
        umask: "0022"

    # nova-scheduler reads neither file, and they outlast an upgrade, which replaces /etc/nova.
    - name: Write the options of the shadow and of the switch
      ansible.builtin.template:
        src: "{{ item }}"
        dest: "/etc/scheduler-worker/{{ item }}"
        group: "{{ nova_system_group_name | default('nova') }}"
        mode: "0640"
      loop: [shadow.conf, switch.conf]
      diff: false
