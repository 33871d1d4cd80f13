-- What claims gained with their attempts, and the fleet's size. Never change this file.
INSERT INTO "scheduler_records" VALUES('claim',X'6A6F696E6564',1,'{"id": "joined", "instance_uuid": "vm-3", "host": "cn-1", "node": "cn-1", "created_at": 6.5, "expires_at": 306.5, "attempts": ["first", "retry"], "request_digest": "digest", "report_timestamp": 5.5, "allocation": {"allocations": {"provider": {"resources": {"VCPU": 1}}}}, "confirmed_at": 7.5}',1798221595.0);
INSERT INTO "scheduler_records" VALUES('fleet_size',X'666C656574',1,'{"hosts_up": 2}',1798221595.0);
