-- What claims gained with their loans, and the note of a bridge. Never change this file.
INSERT INTO "scheduler_records" VALUES('claim',X'6C656E74',1,'{"id": "lent", "instance_uuid": "vm-4", "host": "cn-1", "node": "cn-1", "created_at": 8.5, "expires_at": 308.5, "attempts": ["only"], "allocated_by": ["only"], "loan": {"allocations": {"provider": {"VCPU": 1}}, "generation": 2, "before": {"source": {"VCPU": 1}}}}',1798221595.0);
REPLACE INTO "scheduler_records" VALUES('fleet_size',X'666C656574',1,'{"hosts_up": 3, "has_bridge": true}',1798221595.0);
