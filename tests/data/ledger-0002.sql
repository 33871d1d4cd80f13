-- A ledger of revision 0002. Never change this file.
BEGIN TRANSACTION;
CREATE TABLE scheduler_head (
	ledger_id VARCHAR(36) NOT NULL, 
	sequence BIGINT NOT NULL, 
	tombstones_purged_to BIGINT NOT NULL, is_shadow BOOLEAN DEFAULT 0 NOT NULL, 
	PRIMARY KEY (ledger_id)
);
INSERT INTO "scheduler_head" VALUES('3d634613-2975-4a0d-a65d-03c88597cdee',2,0,0);
CREATE TABLE scheduler_records (
	kind VARCHAR(32) NOT NULL, 
	id_digest BLOB NOT NULL, 
	id BLOB NOT NULL, 
	sequence BIGINT NOT NULL, 
	body TEXT, 
	written_at DOUBLE NOT NULL, 
	CONSTRAINT scheduler_records_by_id PRIMARY KEY (kind, id_digest)
);
INSERT INTO "scheduler_records" VALUES('claim',X'620AB6FAFBA0E28B66B2FEC525F7D160',X'62617265',2,'{"id":"bare","instance_uuid":"vm-1","host":"cn-1","node":"cn-1","created_at":1.5,"expires_at":301.5}',1.798780201871863842e+09);
INSERT INTO "scheduler_records" VALUES('claim',X'B8C8DBD3CFA9AF1B1B90E4C66E5A4E1D',X'66756C6C',2,'{"id":"full","instance_uuid":"vm-2","host":"cn-2","node":"cn-2.example.org","created_at":2.5,"expires_at":362.5,"usage":{"resources":{"PCPU":3,"MEMORY_MB":2048},"vcpus":4,"memory_mb":2048,"disk_gb":20,"hardware":{"topology":{"cells":[{"memory":1024,"shared_cpus":1,"dedicated_cpus":2,"emulator_cpus":1,"page_size":2048,"cpu_policy":"mixed","thread_policy":"require"},{"memory":1024,"page_size":"large"}],"networks":{"physnets":["physnet1"],"tunneled":true},"needs_threads":true},"pci":[{"count":2,"specs":[[["product_id","1520"]]],"numa_policy":"preferred"},{"count":1}]},"project_id":"project","flavor_id":"5","host_type":"large"},"group_ids":["web"],"labels":{"rack":"r7"},"origins":["cn-1"],"in_place":true,"resources_seen_at":3.5,"instance_seen_at":4.5}',1.798780201871863842e+09);
INSERT INTO "scheduler_records" VALUES('group',X'042D9853DCBCB4381D9CB696FBF3E814',X'776562',2,'{"id":"web","policy":"anti-affinity","scope":"rack"}',1.798780201871863842e+09);
INSERT INTO "scheduler_records" VALUES('aggregate',X'9E287F590D2DCBBF387BFB70928E621D',X'37',2,'{"id": "7", "name": "r\u00e4ck", "uuid": "aggregate-uuid", "hosts": ["cn-1"], "metadata": {"ssd": "true"}, "as_of": 5.5}',1.798780201871863842e+09);
INSERT INTO "scheduler_records" VALUES('host_type',X'A57ACDC36B36DF1DB4E71BFDC76FFFEE',X'7370617265',2,'{"id":"spare","host":"cn-2","node":"cn-2.example.org","type":"large"}',1.798780201871863842e+09);
INSERT INTO "scheduler_records" VALUES('claim',X'05CAD665C0EB35E9FF4B973B745D0F0F',X'6A6F696E6564',2,'{"id":"joined","instance_uuid":"vm-3","host":"cn-1","node":"cn-1","created_at":6.5,"expires_at":306.5,"confirmed_at":7.5,"attempts":["first","retry"],"request_digest":"digest","report_timestamp":5.5,"allocation":{"allocations":{"provider":{"resources":{"VCPU":1}}}}}',1.798780201871863842e+09);
INSERT INTO "scheduler_records" VALUES('fleet_size',X'1A9DD1D4C360D5679E33B5FCE0615FCF',X'666C656574',2,'{"hosts_up":3,"has_bridge":true}',1.798780201871863842e+09);
INSERT INTO "scheduler_records" VALUES('claim',X'66DD2E7588987DC37B95CBA162A9E2D8',X'6C656E74',2,'{"id":"lent","instance_uuid":"vm-4","host":"cn-1","node":"cn-1","created_at":8.5,"expires_at":308.5,"attempts":["only"],"allocated_by":["only"],"owned_allocation":{"allocations":{"provider":{"VCPU":1}},"generation":2,"before":{"source":{"VCPU":1}}}}',1.798780201871863842e+09);
INSERT INTO "scheduler_records" VALUES('hold',X'FF3F3C4B3F743A67416943576E64F0F8',X'61623132',2,'{"id": "ab12", "name": "shop", "members": [{"name": "db", "count": 2, "spec": {"flavor": {"vcpus": 2, "memory_mb": 2048, "root_gb": 0, "ephemeral_gb": 0, "swap": 0, "id": null, "name": null, "extra_specs": {"hw:cpu_policy": "dedicated"}}, "demand": {"resources": {"PCPU": 2}, "resources_without_pcpu": {"VCPU": 2}, "required_traits": ["CUSTOM_A"], "forbidden_traits": [], "member_of": [], "not_member_of": []}, "hardware": {"topology": {"cells": [{"memory": 1024, "shared_cpus": 1, "dedicated_cpus": 2, "emulator_cpus": 1, "page_size": 2048, "cpu_policy": "mixed", "thread_policy": "require"}, {"memory": 1024, "page_size": "large"}], "networks": {"physnets": ["physnet1"], "tunneled": true}, "needs_threads": true}, "pci": [{"count": 2, "specs": [[["product_id", "1520"]]], "numa_policy": "preferred"}, {"count": 1}]}, "image": {"id": "image", "disk_format": null, "properties": {}}, "availability_zone": "east", "hints": {"different_host": ["vm-1"]}, "group": {"id": "web", "policy": "anti-affinity", "members": [], "hosts": [], "nodes": [], "max_server_per_host": 1, "scope": "rack"}}, "group_ids": ["web", "rule:stack:ab12:0:anti-affinity:2"]}], "rules": [{"members": ["db"], "group": {"id": "rule:stack:ab12:0:anti-affinity:2", "policy": "anti-affinity", "scope": "rack", "limit": 2, "kind": "stack_rule"}}], "project_id": "project", "until": 9.5, "is_open": true, "is_stack": true}',1.798780201871863842e+09);
INSERT INTO "scheduler_records" VALUES('group',X'22177C34F43BAA5A6D9CAC9B609F7DD0',X'72756C653A737461636B3A616231323A303A616E74692D616666696E6974793A32',2,'{"id":"rule:stack:ab12:0:anti-affinity:2","policy":"anti-affinity","scope":"rack","limit":2,"kind":"stack_rule"}',1.798780201871863842e+09);
INSERT INTO "scheduler_records" VALUES('slot',X'EA76341534FAE72E49A9F3608CBA822F',X'39366139613765662D313338332D353436612D383130622D333230633065313234343164',2,'{"id":"96a9a7ef-1383-546a-810b-320c0e12441d","hold_id":"ab12","member":"db","number":0,"node_key":["cn-2","cn-2"],"instance_uuid":"vm-5","usage":{"resources":{"PCPU":3,"MEMORY_MB":2048},"vcpus":4,"memory_mb":2048,"disk_gb":20,"hardware":{"topology":{"cells":[{"memory":1024,"shared_cpus":1,"dedicated_cpus":2,"emulator_cpus":1,"page_size":2048,"cpu_policy":"mixed","thread_policy":"require"},{"memory":1024,"page_size":"large"}],"networks":{"physnets":["physnet1"],"tunneled":true},"needs_threads":true},"pci":[{"count":2,"specs":[[["product_id","1520"]]],"numa_policy":"preferred"},{"count":1}]},"project_id":"project","flavor_id":"5","host_type":"large"},"fitting_turn":3,"group_ids":["web","rule:stack:ab12:0:anti-affinity:2"]}',1.798780201871863842e+09);
INSERT INTO "scheduler_records" VALUES('slot',X'771AEC63071C225EED2B0445FA71FE97',X'63656337346331632D663634312D353566382D623566322D333964316433306466306431',2,'{"id":"cec74c1c-f641-55f8-b5f2-39d1d30df0d1","hold_id":"ab12","member":"db","number":1,"node_key":["cn-1","cn-1"],"placed_at":8.5}',1.798780201871863842e+09);
INSERT INTO "scheduler_records" VALUES('membership',X'98AC7D7C263F7AAAD12A2044A5AE9285',X'766D2D35',2,'{"id":"vm-5","host":"cn-2","node":"cn-2","group_ids":["web","rule:stack:ab12:0:anti-affinity:2"],"labels":{"rack":"r7"},"hold_id":"ab12","slot_id":"96a9a7ef-1383-546a-810b-320c0e12441d"}',1.798780201871863842e+09);
INSERT INTO "scheduler_records" VALUES('group',X'823C9BDC73692D115E58D52202F38578',X'6F776E',2,'{"id":"own","policy":"exclusivity","kind":"placement_rule","hints":{"valet_groups":"own"}}',1.798780201871863842e+09);
CREATE TABLE scheduler_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT scheduler_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "scheduler_version" VALUES('0002');
CREATE INDEX scheduler_records_by_sequence ON scheduler_records (sequence);
COMMIT;
