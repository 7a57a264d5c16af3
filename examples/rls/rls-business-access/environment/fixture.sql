CREATE TABLE users (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    username text NOT NULL UNIQUE,
    email text NOT NULL,
    is_public boolean NOT NULL DEFAULT false
);
CREATE TABLE channels (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    name text NOT NULL UNIQUE,
    description text NOT NULL DEFAULT '',
    is_public boolean NOT NULL DEFAULT true,
    owner_id uuid NOT NULL REFERENCES users
);
CREATE TABLE channel_moderators (
    channel_id uuid REFERENCES channels ON DELETE CASCADE,
    user_id uuid REFERENCES users ON DELETE CASCADE,
    PRIMARY KEY (channel_id, user_id)
);
CREATE TABLE posts (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    channel_id uuid NOT NULL REFERENCES channels ON DELETE CASCADE,
    author_id uuid NOT NULL REFERENCES users,
    title text NOT NULL,
    content text NOT NULL DEFAULT ''
);
CREATE TABLE comments (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    post_id uuid NOT NULL REFERENCES posts ON DELETE CASCADE,
    author_id uuid NOT NULL REFERENCES users,
    content text NOT NULL
);

CREATE FUNCTION app_current_user_id() RETURNS uuid LANGUAGE sql STABLE SECURITY DEFINER
    RETURN nullif(current_setting('app.current_user_id', true), '')::uuid;
CREATE FUNCTION is_channel_owner(channel uuid, who uuid) RETURNS boolean
    LANGUAGE sql STABLE SECURITY DEFINER
    RETURN EXISTS (SELECT FROM channels WHERE id = channel AND owner_id = who);
CREATE FUNCTION is_channel_moderator(channel uuid, who uuid) RETURNS boolean
    LANGUAGE sql STABLE SECURITY DEFINER
    RETURN EXISTS (SELECT FROM channel_moderators WHERE channel_id = channel AND user_id = who);
CREATE FUNCTION can_moderate_channel(channel uuid, who uuid) RETURNS boolean
    LANGUAGE sql STABLE SECURITY DEFINER
    RETURN is_channel_owner(channel, who) OR is_channel_moderator(channel, who);

-- Each id is the MD5 of a name, so that the checks can name a row that they may not see.
INSERT INTO users
SELECT md5(name)::uuid, name, name || '@example.org', is_public
FROM (VALUES ('alice', true), ('bob', true), ('charlie', false), ('diana', true), ('eve', false))
    AS given (name, is_public);

INSERT INTO channels (id, name, is_public, owner_id)
SELECT md5(name)::uuid, name, is_public, md5(owner)::uuid
FROM (VALUES ('general', true, 'alice'), ('tech-talk', true, 'bob'), ('random', false, 'charlie'))
    AS given (name, is_public, owner);

INSERT INTO channel_moderators
VALUES (md5('general')::uuid, md5('bob')::uuid), (md5('tech-talk')::uuid, md5('diana')::uuid);

INSERT INTO posts (id, channel_id, author_id, title)
SELECT md5(title)::uuid, md5(channel)::uuid, md5(author)::uuid, title
FROM (VALUES
    ('Welcome', 'general', 'alice'),
    ('Lunch', 'general', 'charlie'),
    ('Indexes', 'tech-talk', 'bob'),
    ('Gossip', 'random', 'eve')
) AS given (title, channel, author);

INSERT INTO comments
SELECT md5(content)::uuid, md5(post)::uuid, md5(author)::uuid, content
FROM (VALUES
    ('Thanks', 'Welcome', 'bob'),
    ('At noon', 'Lunch', 'diana'),
    ('Try a partial one', 'Indexes', 'alice'),
    ('Do tell', 'Gossip', 'charlie')
) AS given (content, post, author);
