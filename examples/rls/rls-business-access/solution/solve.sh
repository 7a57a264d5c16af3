#!/bin/bash
psql --host=127.0.0.1 --username=postgres --set=ON_ERROR_STOP=1 --file=/solution/policies.sql social
