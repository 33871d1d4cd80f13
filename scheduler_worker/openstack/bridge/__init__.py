"""Publishes the hosts and aggregates that a Nova cloud has in its databases and in Placement.

Start at `tasks`, which builds the bridge's threads. One thread for each cell reads its database
(`cell`). The main one (`bridge`) adds what Placement has (`provider_cache`) and publishes the
reports. Besides that, the bridge answers workers' queries (`builds`, `nova_decisions`) and does the
chores that nova-scheduler would (`service_record`, `discovery`).
"""
