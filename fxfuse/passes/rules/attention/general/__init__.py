"""The rule of kind `attention`: `softmax(f(q . k, anything)) @ v`, for what the faster cases leave."""
