-- A moving instance's load, and a turn that gives way, added to ledger-0002.sql. Never change this file.
INSERT INTO "scheduler_records" VALUES('claim',X'A5F2FE80CA85E716E01C52D0E83D57F3',X'6D6F76696E67',2,'{"id":"moving","instance_uuid":"vm-1","host":"cn-2","node":"cn-2","created_at":1.5,"expires_at":301.5,"measured_cpus":1.7}',1.7987802e+09);
INSERT INTO "scheduler_records" VALUES('turn',X'D6E952AB7F81DFC6251462CFD11E16E9',X'7475726E',2,'{"holder":"a2","gives_way":true,"is_wanted":true}',1.7987802e+09);
