BEGIN;

CREATE FUNCTION can_see_channel(channel uuid) RETURNS boolean LANGUAGE sql STABLE SECURITY DEFINER
    RETURN EXISTS (SELECT FROM channels WHERE id = channel AND is_public)
        OR can_moderate_channel(channel, app_current_user_id());
CREATE FUNCTION can_see_post(post uuid) RETURNS boolean LANGUAGE sql STABLE SECURITY DEFINER
    RETURN EXISTS (SELECT FROM posts WHERE id = post AND can_see_channel(channel_id));
CREATE FUNCTION can_change_post(post uuid) RETURNS boolean LANGUAGE sql STABLE SECURITY DEFINER
    RETURN EXISTS (
        SELECT FROM posts WHERE id = post AND (
            author_id = app_current_user_id()
            OR can_moderate_channel(channel_id, app_current_user_id())));

ALTER TABLE users ENABLE ROW LEVEL SECURITY;
CREATE POLICY see ON users FOR SELECT USING (is_public OR id = app_current_user_id());
CREATE POLICY make ON users FOR INSERT WITH CHECK (id = app_current_user_id());
CREATE POLICY change ON users FOR UPDATE USING (id = app_current_user_id());
CREATE POLICY remove ON users FOR DELETE USING (id = app_current_user_id());

ALTER TABLE channels ENABLE ROW LEVEL SECURITY;
CREATE POLICY see ON channels FOR SELECT
    USING (owner_id = app_current_user_id() OR can_see_channel(id));
CREATE POLICY make ON channels FOR INSERT WITH CHECK (owner_id = app_current_user_id());
CREATE POLICY change ON channels FOR UPDATE USING (owner_id = app_current_user_id());
CREATE POLICY remove ON channels FOR DELETE USING (owner_id = app_current_user_id());

ALTER TABLE channel_moderators ENABLE ROW LEVEL SECURITY;
CREATE POLICY see ON channel_moderators FOR SELECT USING (true);
CREATE POLICY make ON channel_moderators FOR INSERT
    WITH CHECK (is_channel_owner(channel_id, app_current_user_id()));
CREATE POLICY remove ON channel_moderators FOR DELETE
    USING (is_channel_owner(channel_id, app_current_user_id()));
CREATE POLICY resign ON channel_moderators FOR DELETE USING (user_id = app_current_user_id());

ALTER TABLE posts ENABLE ROW LEVEL SECURITY;
CREATE POLICY see ON posts FOR SELECT USING (can_see_channel(channel_id));
CREATE POLICY make ON posts FOR INSERT WITH CHECK (author_id = app_current_user_id());
CREATE POLICY change ON posts FOR UPDATE USING (can_change_post(id));
CREATE POLICY remove ON posts FOR DELETE USING (can_change_post(id));

ALTER TABLE comments ENABLE ROW LEVEL SECURITY;
CREATE POLICY see ON comments FOR SELECT USING (can_see_post(post_id));
CREATE POLICY make ON comments FOR INSERT WITH CHECK (author_id = app_current_user_id());
CREATE POLICY change ON comments FOR UPDATE
    USING (author_id = app_current_user_id() OR can_change_post(post_id));
CREATE POLICY remove ON comments FOR DELETE
    USING (author_id = app_current_user_id() OR can_change_post(post_id));

COMMIT;
