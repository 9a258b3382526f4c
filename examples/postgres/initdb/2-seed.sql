INSERT INTO accounts VALUES ('ada', 100), ('grace', 50), ('linus', 0);
