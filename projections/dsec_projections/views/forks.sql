-- One row for each fork. It names its parent by an id, which a later sandbox may have taken.
CREATE OR REPLACE VIEW forks AS
SELECT
    fork.id AS sandbox_id, fork.serial, fork.project,
    parent.id AS parent_id, parent.serial AS parent_serial, fork.forked_at_step AS parent_step
FROM (FROM sandboxes WHERE forked_from IS NOT NULL) AS fork
ASOF JOIN sandboxes AS parent
    ON parent.project = fork.project AND parent.id = fork.forked_from
        AND fork.serial > parent.serial;
