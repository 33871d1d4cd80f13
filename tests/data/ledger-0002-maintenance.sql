-- The turn and a maintenance run, added to ledger-0002.sql.
INSERT INTO "scheduler_records" VALUES('turn',X'D6E952AB7F81DFC6251462CFD11E16E9',X'7475726E',2,'{"holder":"a1","description":"a command","run":"patch","since":1.5,"expires_at":21.5,"moves":[{"instance":"vm-1","source":"cn-1","target":"cn-2","kind":"cold"}]}',1.7987802e+09);
INSERT INTO "scheduler_records" VALUES('maintenance_run',X'6E1BE6E49088078FA88C994FE6B7AD9E',X'7061746368',2,'{"id":"patch","hosts":["cn-1","cn-2"],"created_at":1.5,"where":["rack=r7"]}',1.7987802e+09);
INSERT INTO "scheduler_records" VALUES('host_progress',X'DCF3265CAE5AD546BD3EAED4318B3F0A',X'353A70617463683A636E2D31',2,'{"id":"5:patch:cn-1","run":"patch","host":"cn-1","state":"failed","reason":"It is not up.","has_run":true}',1.7987802e+09);
