"""Search algorithms, which select tokens from the transformed logits."""
