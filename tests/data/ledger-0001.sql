-- A ledger as the first release wrote it. Never change this file.
BEGIN TRANSACTION;
CREATE TABLE scheduler_head (
	ledger_id VARCHAR(36) NOT NULL,
	sequence BIGINT NOT NULL,
	purged_to BIGINT NOT NULL,
	PRIMARY KEY (ledger_id)
);
INSERT INTO "scheduler_head" VALUES('468badbb-649f-4670-b567-837241837165',1,0);
CREATE TABLE scheduler_records (
	kind VARCHAR(32) NOT NULL,
	id BLOB NOT NULL,
	sequence BIGINT NOT NULL,
	body TEXT,
	written_at DOUBLE NOT NULL,
	PRIMARY KEY (kind, id)
);
INSERT INTO "scheduler_records" VALUES('claim',X'62617265',1,'{"id": "bare", "instance_uuid": "vm-1", "host": "cn-1", "node": "cn-1", "created_at": 1.5, "expires_at": 301.5}',1.79822159520835614205e+09);
INSERT INTO "scheduler_records" VALUES('claim',X'66756C6C',1,'{"id": "full", "instance_uuid": "vm-2", "host": "cn-2", "node": "cn-2.example.org", "created_at": 2.5, "expires_at": 362.5, "resources": {"PCPU": 3, "MEMORY_MB": 2048}, "vcpus": 4, "memory_mb": 2048, "disk_gb": 20, "hardware": {"topology": {"cells": [{"memory": 1024, "shared_cpus": 1, "dedicated_cpus": 2, "emulator_cpus": 1, "page_size": 2048, "cpu_policy": "mixed", "thread_policy": "require"}, {"memory": 1024, "page_size": "large"}], "networks": {"physnets": ["physnet1"], "tunneled": true}, "needs_threads": true}, "pci": [{"count": 2, "specs": [[["product_id", "1520"]]], "numa_policy": "preferred"}, {"count": 1}]}, "project_id": "project", "flavor_id": "5", "groups": {"web": "rack"}, "labels": {"rack": "r7"}, "host_type": "large", "origins": ["cn-1"], "in_place": true, "resources_seen_at": 3.5, "instance_seen_at": 4.5}',1.79822159520835614205e+09);
INSERT INTO "scheduler_records" VALUES('aggregate',X'37',1,'{"id": "7", "name": "r\u00e4ck", "uuid": "aggregate-uuid", "hosts": ["cn-1"], "metadata": {"ssd": "true"}, "as_of": 5.5}',1.79822159520835614205e+09);
INSERT INTO "scheduler_records" VALUES('host_type',X'7370617265',1,'{"id": "spare", "host": "cn-2", "node": "cn-2.example.org", "type": "large"}',1.79822159520835614205e+09);
INSERT INTO "scheduler_records" VALUES('claim',X'656E646564',1,NULL,1.79822159520835614205e+09);
CREATE TABLE scheduler_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT scheduler_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "scheduler_version" VALUES('0001');
CREATE INDEX ix_scheduler_records_sequence ON scheduler_records (sequence);
COMMIT;
