-- The rule of a claim's server group. Never change this file.
INSERT INTO "scheduler_records" VALUES('claim',X'72756C6564',1,'{"id": "ruled", "instance_uuid": "vm-9", "host": "cn-1", "node": "cn-1", "created_at": 1.5, "expires_at": 9.5, "policy": "anti-affinity", "max_server_per_host": 2}',1798221595.0);
