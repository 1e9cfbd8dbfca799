add_executable(recurd-cli
  advance.c arguments.c batch.c file.c inspect.c main.c manage.c models.c print.c sequences.c target.c
  check.c command.c transfer.c doctor.c samples.c top.c)
target_link_libraries(recurd-cli PRIVATE librecurd recurd_protocol recurd_settings recurd_state_file)
install(TARGETS recurd-cli)
