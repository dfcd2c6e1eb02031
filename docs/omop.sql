-- New users of celecoxib or diclofenac, and their first gastrointestinal bleed, from the OMOP common data model 5.
-- It is tested on DuckDB. For another study, change the three concepts in `arms` and `outcomes`.
WITH arms (concept, drug) AS (VALUES (1118084, 'celecoxib'), (1124300, 'diclofenac')),
outcomes AS (
    SELECT person_id, condition_start_date AS day
    FROM condition_occurrence
    WHERE condition_concept_id = 192671 OR condition_concept_id IN (
        SELECT descendant_concept_id FROM concept_ancestor WHERE ancestor_concept_id = 192671
    )
),
starts AS (
    SELECT person_id, drug, drug_era_start_date AS day,
        row_number() OVER (PARTITION BY person_id ORDER BY drug_era_start_date) AS place,
        count(*) OVER (PARTITION BY person_id, drug_era_start_date) AS drugs_that_day
    FROM drug_era JOIN arms ON drug_concept_id = concept
),
new_users AS (
    SELECT starts.*, observation_period_start_date AS observed_from, observation_period_end_date AS observed_to
    FROM starts JOIN observation_period USING (person_id)
    WHERE place = 1 AND day BETWEEN observation_period_start_date AND observation_period_end_date
),
bleeds AS (
    SELECT person_id,
        min(outcomes.day) FILTER (WHERE outcomes.day BETWEEN new_users.day AND observed_to) AS first_after,
        count(*) FILTER (WHERE outcomes.day < new_users.day) AS earlier
    FROM new_users JOIN outcomes USING (person_id)
    GROUP BY person_id
),
records AS (
    SELECT person_id, condition_start_date AS day, 'condition ' || condition_concept_id AS code FROM condition_occurrence
    UNION
    SELECT person_id, drug_era_start_date, 'drug ' || drug_concept_id FROM drug_era
),
histories AS (
    SELECT person_id, string_agg(DISTINCT code, ';' ORDER BY code) AS history
    FROM new_users JOIN records USING (person_id)
    WHERE records.day < new_users.day
    GROUP BY person_id
)
SELECT person_id, drug, drugs_that_day,
    extract(year FROM day) - year_of_birth AS age,
    extract(year FROM day) AS start_year,
    CASE gender_concept_id WHEN 8507 THEN 'male' WHEN 8532 THEN 'female' END AS sex,
    day - observed_from AS days_observed_before,
    coalesce(earlier, 0) AS earlier_bleeds,
    coalesce(history, '') AS history,
    coalesce(first_after, observed_to) - day AS days,
    CASE WHEN first_after IS NULL THEN 0 ELSE 1 END AS bled
FROM new_users
JOIN person USING (person_id)
LEFT JOIN bleeds USING (person_id)
LEFT JOIN histories USING (person_id)
ORDER BY person_id
